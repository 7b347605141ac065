"""What each release offered and stored. Never edit or regenerate its files to mend a test."""

import json
import shutil
from pathlib import Path

from tests.runner.project import Project

RELEASES = FIRST, SECOND = Path(__file__).with_name("0878e62"), Path(__file__).with_name("b9c758b")


def read_json(path):
    return json.loads(path.read_bytes())


def users_project(folder, release):
    shutil.copytree(release, folder, dirs_exist_ok=True)
    return Project(folder)
