import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


def lines_of(name):
    return [line for line in (ROOT / "docker" / name).read_text().splitlines() if not line.startswith("#")]


def test_the_images_pins_satisfy_the_projects_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["fbgemm"], *lines_of("requirements.in")]
    pins = dict(line.split("==") for line in lines_of("requirements.txt"))

    def is_met(requirement):
        pin = pins.get(canonicalize_name(requirement.name))
        return pin is not None and pin in requirement.specifier

    unmet = [each for each in wanted if not is_met(Requirement(each))]
    assert not unmet, "Run the command at the top of docker/requirements.txt."
