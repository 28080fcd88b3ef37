"""What runs a stage: its base class, references, the runner, the planner and the Prefect wrapper."""
