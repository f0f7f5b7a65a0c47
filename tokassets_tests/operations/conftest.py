import pytest

from tokassets.models import evaluation, model
from tokassets_tests.kit import Project
from tokassets_tests.operations.every_kind import MODELS, every_kind, write_inputs
from tokassets_tests.operations.rig import every_stage, exported, write_corpus


def _fill(project):
    write_corpus(project)
    project.write_recipe(**every_stage())
    return project


@pytest.fixture
def full(project):
    """A project with every stage, not yet built."""
    return _fill(project)


@pytest.fixture(scope="session")
def undisturbed(template, tmp_path_factory):
    """What `full` exports when it is built locally and nothing goes wrong."""
    project = _fill(Project.from_template(template, tmp_path_factory.mktemp("calm") / "project"))
    project.build()
    return exported(project)


@pytest.fixture
def s3(monkeypatch):
    from tokassets_tests.servers.s3 import serve_s3

    with serve_s3("bucket", "corpus", "other") as server:
        # Without the client's own waits, which take many seconds.
        server.env["AWS_MAX_ATTEMPTS"] = "1"
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def everything(project, monkeypatch):
    """Models run in this process, unless it is a build that is to be killed."""
    from transformers import AutoTokenizer

    from tokassets_tests.models.tiny import save_model

    for module in (model, evaluation):
        monkeypatch.setattr(module, "run_in_child", lambda task, *_: task())
    save_model(
        project.folder / "base", "llama", AutoTokenizer.from_pretrained(project.folder / "bytes")
    )
    write_inputs(project)
    project.write_recipe(**every_kind(), **MODELS)
    return project
