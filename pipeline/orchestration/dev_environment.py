"""Prints the `.env` that points a plain `dagster dev` at the home. `make setup` saves it."""

import json

from resources.home.layout import Home
from resources.tracking.dagster_instance import prepare_dagster_home

if __name__ == "__main__":
    home = Home.at()
    for name, path in {"CRAFTLINE_HOME": home.root, "DAGSTER_HOME": prepare_dagster_home(home)}.items():
        print(f"{name}={json.dumps(str(path), ensure_ascii=False)}")
