# Save as .github/workflows/gate.yml, in a repository that holds policy.toml and certmark.pem
# (from `certmark public-key`). It needs the secret CERTMARK_API_KEY, a pipeline's key, and the
# variables CERTMARK_URL, MLFLOW_TRACKING_URI and CERTMARK_SOURCE: the URL of the client's wheel,
# or of your clone as git+https://…#subdirectory=client.
name: Gate a model

on:
  workflow_dispatch:
    inputs:
      model:
        description: The version to gate, as models:/NAME/VERSION
        required: true

permissions:
  contents: read

env:
  MODEL: ${{ inputs.model }}
  CERTMARK_SOURCE: ${{ vars.CERTMARK_SOURCE }}
  CERTMARK_URL: ${{ vars.CERTMARK_URL }}
  MLFLOW_TRACKING_URI: ${{ vars.MLFLOW_TRACKING_URI }}

jobs:
  gate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install "certmark-client[mlflow] @ $CERTMARK_SOURCE"
      - run: certmark gate policy.toml "$MODEL" --markdown "$GITHUB_STEP_SUMMARY"
        env:
          CERTMARK_API_KEY: ${{ secrets.CERTMARK_API_KEY }}
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: certificates
          path: certificates/

  deploy:
    needs: gate
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v5
        with:
          name: certificates
          path: certificates/
      - run: pip install "certmark-client[mlflow] @ $CERTMARK_SOURCE"
      - run: mlflow artifacts download --artifact-uri "$MODEL" --dst-path model
      - run: certmark revocations > revoked.json
      - run: >-
          certmark check certificates/*.json --policy policy.toml --model model
          --public-key certmark.pem --revocations revoked.json
      # Deploy the folder `model` here.
