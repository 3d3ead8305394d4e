import pytest
from click.testing import CliRunner

from jaxdata.cli import main


@pytest.fixture
def command():
    """Runs `jaxdata ...`. Any exception but a plain exit fails the test, as it would show the user a traceback."""
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
