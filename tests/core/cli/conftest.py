import pytest
from command_line import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
