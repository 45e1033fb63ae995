name: refrt conformance
description: Gates an ONNX runtime on conformance cases, or merges the reports of shards and gates on those.

inputs:
  backend:
    description: The runtime to test, as in "command:build/run-model". Give this or `reports`.
  name:
    description: What reports and the expectations file call the backend.
  suite:
    description: Built-in suites, one a line. Without `suite` and `cases`, the backend suite of onnx runs.
  cases:
    description: Folders of cases, one a line.
  keywords:
    description: Run only the cases that fit one of these, given one a line.
  shard:
    description: The part of the cases to run, as in "1/2".
  timeout:
    description: The seconds that one case may take.
  reports:
    description: Run nothing, and merge every report.json below this folder.
  since:
    description: With `reports`, the JSON report of an earlier run to compare with.
  expect:
    description: The expectations file. Without one, every failure fails the step.
  strict:
    description: Whether a known failure that now passes fails the step.
    default: "false"
  output:
    description: The folder that gets report.json, report.xml, report.md and report.html.
    default: refrt-report
  python:
    description: The interpreter, 3.11 or later, into whose environment refrt is installed.
    default: python
  onnx-version:
    description: The backend suite comes from this version of onnx. Record the expectations with the same one.
    default: 1.24.0

# Inputs reach the scripts only as environment variables, so that they stay text.
runs:
  using: composite
  steps:
    - name: Install refrt
      shell: bash
      env:
        INPUT_PYTHON: ${{ inputs.python }}
        INPUT_ONNX_VERSION: ${{ inputs.onnx-version }}
      run: |
        "$INPUT_PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH" "onnx==$INPUT_ONNX_VERSION"

    - name: Gate
      shell: bash
      env:
        INPUT_PYTHON: ${{ inputs.python }}
        INPUT_BACKEND: ${{ inputs.backend }}
        INPUT_NAME: ${{ inputs.name }}
        INPUT_SUITE: ${{ inputs.suite }}
        INPUT_CASES: ${{ inputs.cases }}
        INPUT_KEYWORDS: ${{ inputs.keywords }}
        INPUT_SHARD: ${{ inputs.shard }}
        INPUT_TIMEOUT: ${{ inputs.timeout }}
        INPUT_REPORTS: ${{ inputs.reports }}
        INPUT_SINCE: ${{ inputs.since }}
        INPUT_EXPECT: ${{ inputs.expect }}
        INPUT_STRICT: ${{ inputs.strict }}
        INPUT_OUTPUT: ${{ inputs.output }}
      run: |
        refuse() { echo "::error::$1"; exit 2; }
        add() {  # A flag, once for each line of its value.
          while IFS= read -r line; do
            line=${line%$'\r'}
            if [ -n "$line" ]; then words+=("$1=$line"); fi
          done <<< "$2"
        }
        if [ -z "$INPUT_OUTPUT" ]; then refuse "The input output must name a folder."; fi
        # The report of an earlier run must not pass for that of one which dies.
        rm -f -- "$INPUT_OUTPUT"/report.{json,xml,md,html}

        if [ -n "$INPUT_REPORTS" ]; then
          words=(report)
          if [[ $INPUT_REPORTS != /* ]]; then INPUT_REPORTS=./$INPUT_REPORTS; fi
          while IFS= read -r -d '' file; do words+=("$file"); done < <(find -L "$INPUT_REPORTS" -name report.json -print0)
          if [ ${#words[@]} = 1 ]; then refuse "No shard has left a report.json in the folder of reports."; fi
        elif [ -n "$INPUT_BACKEND" ]; then
          words=(conformance)
        else
          refuse "Give the input backend, or reports."
        fi
        add --backend "$INPUT_BACKEND"
        add --name "$INPUT_NAME"
        add --suite "$INPUT_SUITE"
        add --cases "$INPUT_CASES"
        add --keyword "$INPUT_KEYWORDS"
        add --shard "$INPUT_SHARD"
        add --timeout "$INPUT_TIMEOUT"
        add --since "$INPUT_SINCE"
        add --expect "$INPUT_EXPECT"
        case $INPUT_STRICT in
          true) words+=(--strict) ;;
          false) ;;
          *) refuse "The input strict must be true or false." ;;
        esac

        status=0
        "$INPUT_PYTHON" -P -m refrt "${words[@]}" --json="$INPUT_OUTPUT/report.json" --junit="$INPUT_OUTPUT/report.xml" \
          --markdown="$INPUT_OUTPUT/report.md" --html="$INPUT_OUTPUT/report.html" || status=$?
        if [ -f "$INPUT_OUTPUT/report.md" ]; then cat -- "$INPUT_OUTPUT/report.md" >> "$GITHUB_STEP_SUMMARY"; fi
        exit "$status"
