# Add this to .gitlab-ci.yml. Set the CI/CD variable REFRT_REPOSITORY to the address of refrt's git repository,
# followed by @ and a commit, and replace the backend with your own.
.refrt:
  image: python:3.11
  variables:
    REFRT_BACKEND: command:build/run-model
    REFRT_EXPECT: known.toml
  before_script:
    # The cases come from onnx, so record the expectations with the same version.
    - python -m pip install --quiet "refrt @ git+$REFRT_REPOSITORY" onnx==1.24.0

conformance-shard:
  extends: .refrt
  parallel: 2
  script:
    # Build your runtime here, or take it from an earlier job.
    - >
      refrt conformance --backend="$REFRT_BACKEND" --name=ours --expect="$REFRT_EXPECT"
      --shard="$CI_NODE_INDEX/$CI_NODE_TOTAL" --json="shards/$CI_NODE_INDEX.json"
  artifacts:
    when: always
    paths: [shards]

conformance:
  extends: .refrt
  needs: [conformance-shard]
  when: always
  script:
    - refrt report shards/*.json --expect="$REFRT_EXPECT" --json=report.json --junit=report.xml --html=report.html
  artifacts:
    when: always
    paths: [report.json, report.html]
    reports:
      junit: report.xml
