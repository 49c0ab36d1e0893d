"""Running the `jax-mx` command."""

import json

import pytest

from jax_mx.cli import main


@pytest.fixture
def run(capsys):
    """Run a command that must end with `status`. Return its output, or its error."""

    def run(*arguments, status=0):
        actual = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert actual == status, err
        return err if status else json.loads(out) if "--json" in arguments else out

    return run
