import warnings

import pytest

from asp.cli.main import main


@pytest.fixture
def run(capsys):
    """Gives the output, or the one line of a failure. `run.warnings` holds the last run's."""

    def call(*arguments, fails=False):
        capsys.readouterr()
        with warnings.catch_warnings():
            warnings.filterwarnings("always", module=r"asp\.(cli\.|hf\.(batches|loaded_model))")
            try:
                status = main([str(each) for each in arguments])
            except SystemExit as stop:
                status = stop.code
        out, err = capsys.readouterr()
        call.warnings = [line for line in err.splitlines() if line.startswith("asp: warning: ")]
        assert bool(status) == fails, err
        assert err.count("\n") == fails + len(call.warnings), err
        return err if fails else out

    return call
