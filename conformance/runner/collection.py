"""Which tests a process runs: the catalogue's cells are added, and other shards' are dropped."""

import sys
from collections.abc import Generator

import pytest

from conformance.errors import UsageError
from conformance.known_failures import KnownFailure
from conformance.runner.journal import CATALOGUE_NODE, Inventory, Journal, RunConfig


class Collection:
    """The plugin that amends the collected tests, and notes them in the journal."""

    def __init__(self, run_config: RunConfig, journal: Journal) -> None:
        self._run_config, self._settings = run_config, run_config.settings
        self._journal = journal
        self.shipped_known: list[KnownFailure] = []  # those that come with the catalogues

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        inventory = Inventory({item.nodeid for item in items})
        has_catalogue = self._run_config.has_catalogue
        try:
            # A run of unrelated tests does not import torch for this.
            if has_catalogue or "devices" in self._settings.options or "torch" in sys.modules:
                self._validate_devices_and_case_ids()
            if has_catalogue:
                items += self._catalogue_items(session, inventory)
        except UsageError as error:
            self._journal.usage_error.put(str(error))
            items.clear()
        self._journal.inventory.put(inventory)
        had_items, keyword = bool(items), session.config.option.keyword
        yield  # -k and -m deselect here
        if keyword and had_items and not items and self._run_config.is_command:
            what = "operator, device or dtype; see `gradconform list`" if has_catalogue else "test"
            self._journal.usage_error.put(f"-k {keyword!r} matches no {what}")
        if self._settings.shard:
            _keep_shard(session.config, items, *self._settings.shard)

    def _validate_devices_and_case_ids(self) -> None:
        from conformance.devices import parse_device, require_device
        from conformance.generator.recipe import Recipe

        settings = self._settings
        # A device asked for by an option must exist. One from the project's file may be absent.
        validate = require_device if "devices" in settings.options else parse_device
        try:
            for device in settings.devices:
                validate(device)
        except UsageError as error:
            raise settings.error_in("devices", error) from None
        for number, entry in enumerate(self._run_config.known, start=1):
            try:
                Recipe.from_id(entry.case)
                Recipe.from_id(entry.control or entry.case)
            except UsageError as error:
                raise UsageError(f"{settings.known_failures}: entry {number}: {error}") from None
        if self._run_config.replay:
            Recipe.from_id(self._run_config.replay.case_id)

    def _catalogue_items(self, session: pytest.Session, inventory: Inventory) -> list[pytest.Item]:
        from conformance.dtypes import dtype_name
        from conformance.runner import cells

        settings = self._settings
        for name, operator in cells.installed_operators(settings).items():
            inventory.catalogue[name] = [dtype_name(dtype) for dtype in operator.dtypes]
        selected = cells.selected_cells(settings)
        if not selected and settings.dtypes:
            dtypes = " or ".join(settings.dtypes)
            raise UsageError(f"no selected operator takes {dtypes}; see `gradconform list`")
        if not selected:
            raise UsageError("the installed catalogues hold no operator")
        self.shipped_known += cells.shipped_known_failures(settings)
        return [
            cells.CellItem.from_parent(
                session, name=cell.name, nodeid=CATALOGUE_NODE + cell.name, cell=cell
            )
            for cell in selected
        ]


def _keep_shard(config: pytest.Config, items: list[pytest.Item], index: int, count: int) -> None:
    """Keep every `count`-th test in sorted order, which no plugin that shuffles can change."""

    def order(item: pytest.Item) -> tuple[str, str]:
        # A device's cells stay together, so that those of an absent one spread evenly.
        return getattr(getattr(item, "cell", None), "device", ""), item.nodeid

    kept = set(sorted(items, key=order)[index - 1 :: count])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
