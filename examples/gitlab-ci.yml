# Save as .gitlab-ci.yml, in a repository that holds policy.toml and certmark.pem (from
# `certmark public-key`). It needs the masked variable CERTMARK_API_KEY, a pipeline's key, and the
# variables CERTMARK_URL, MLFLOW_TRACKING_URI and CERTMARK_SOURCE: the URL of the client's wheel,
# or of your clone as git+https://…#subdirectory=client.
variables:
  MODEL:
    description: The version to gate, as models:/NAME/VERSION

workflow:
  rules:
    - if: $MODEL

default:
  image: python:3.12
  before_script:
    - pip install "certmark-client[mlflow] @ $CERTMARK_SOURCE"

gate:
  stage: test
  script:
    - certmark gate policy.toml "$MODEL" --junit certmark.xml
  artifacts:
    when: always
    paths:
      - certificates/
    reports:
      junit: certmark.xml

deploy:
  stage: deploy
  needs: [gate]
  script:
    - mlflow artifacts download --artifact-uri "$MODEL" --dst-path model
    - certmark revocations > revoked.json
    - >-
      certmark check certificates/*.json --policy policy.toml --model model
      --public-key certmark.pem --revocations revoked.json
    # Deploy the folder `model` here.
