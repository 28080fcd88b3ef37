# A nightly retrain on a work pool. Install Safelight where the workers run, set the recipe's location, and:
#
#   prefect work-pool create gpu --type process
#   prefect deploy --all
#   prefect worker start --pool gpu --limit 1

pull: []

deployments:
  - name: nightly
    entrypoint: safelight.flows.finetune
    parameters:
      recipe: s3://my-bucket/recipe.toml
    schedules:
      - cron: "0 3 * * *"
        timezone: UTC
    work_pool:
      name: gpu

  - name: nightly
    entrypoint: safelight.flows.stage
    parameters:
      recipe: s3://my-bucket/recipe.toml
      stage: train
    work_pool:
      name: gpu
