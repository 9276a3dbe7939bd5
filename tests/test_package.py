import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from funcnn.core.extras import require

IMPORT = """
import sys, jax
before = dict(jax.config.values)
import funcnn
assert {name: jax.config.values[name] for name in before} == before
extras = {"torch", "flax", "huggingface_hub", "transformers", "sklearn", "matplotlib", "tokenizers"}
assert not extras & sys.modules.keys(), extras & sys.modules.keys()
assert "safetensors" not in sys.modules  # benchmarks.card runs beside only jax, torch and flax
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
assert jax.device_count("cpu") == 3
"""


def test_importing_loads_no_extra_starts_no_backend_and_changes_no_setting():
    subprocess.run([sys.executable, "-c", IMPORT], check=True)


@pytest.mark.parametrize("package", ["torch", "flax", "huggingface_hub"])
def test_a_missing_extra_gives_the_install_command(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f"reading needs {package}.*pip install {package}"):
        require(package, "reading")


@pytest.mark.parametrize("line", ["from jax import gone", "import jax.gone"])
def test_an_extra_that_fails_to_import_gives_the_cause(line, tmp_path, monkeypatch):
    (tmp_path / "flax.py").write_text(line)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flax", raising=False)
    with pytest.raises(ImportError, match=r"needs flax, which is installed but fails to import.*gone"):
        require("flax", "to_flax")


@pytest.mark.parametrize(("package", "version"), [("optax", "0.2.7"), ("flax", "0.12.0")])
def test_a_version_that_fails_to_import_beside_the_oldest_jax_is_not_allowed(package, version):
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["flax"]])
    assert [version in each.specifier for each in requirements if each.name == package] == [False]
