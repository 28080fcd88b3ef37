"""The stages: what each reads, and how it is built. Private. Only `wrapper` imports Prefect."""
