"""Which tests a process runs: the catalogue's cells are added, and other shards' are dropped."""

import sys
from collections.abc import Generator

import pytest

from conformance.errors import UsageError
from conformance.runner.journal import Inventory, Journal
from conformance.runner.known import KnownFailure
from conformance.runner.plan import Plan
from conformance.runner.settings import Settings

CATALOGUE_NODE = "catalogue::"


class Collection:
    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan = plan
        self._journal = journal
        self.shipped_known: list[KnownFailure] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        inventory = Inventory({item.nodeid for item in items})
        try:
            self._check_plan()
            if self._plan.catalogue:
                items += self._catalogue_items(session, inventory)
        except UsageError as error:
            self._journal.note_usage_error(str(error))
            items.clear()
        self._journal.note_inventory(inventory)
        offered = bool(items)
        yield  # -k and -m deselect here
        if offered and not items and self._plan.dedicated and session.config.option.keyword:
            self._journal.note_usage_error(_no_match(session.config.option.keyword, inventory))
        if self._plan.settings.shard:
            _keep_shard(session.config, items, *self._plan.settings.shard)

    def _check_plan(self) -> None:
        """What only the engine can judge. A run of unrelated tests does not load it for that."""
        plan, settings = self._plan, self._plan.settings
        if not (plan.catalogue or "devices" in settings.options or "torch" in sys.modules):
            return
        from conformance.devices import parse_device, require_device
        from conformance.generator.recipe import Recipe

        # A device asked for by an option must exist. One from the project's file may be absent.
        check = require_device if "devices" in settings.options else parse_device
        try:
            for device in settings.devices:
                check(device)
        except UsageError as error:
            raise settings.blame("devices", error) from None
        for number, entry in enumerate(plan.known, start=1):
            try:
                parse_device(entry.device or "cpu")
                Recipe.from_id(entry.case)
            except UsageError as error:
                raise UsageError(f"{settings.known_failures}: entry {number}: {error}") from None
        if plan.replay:
            Recipe.from_id(plan.replay.case_id)

    def _catalogue_items(self, session: pytest.Session, inventory: Inventory) -> list[pytest.Item]:
        from conformance.dtypes import dtype_name
        from conformance.runner import cells

        settings = self._plan.settings
        for name, operator in cells.installed_operators(settings).items():
            inventory.catalogue[name] = [dtype_name(dtype) for dtype in operator.dtypes]
        selected = cells.selected_cells(settings)
        if not selected:
            raise UsageError(_no_cells(settings))
        self.shipped_known += cells.shipped_known_failures(settings)
        return [
            cells.CellItem.from_parent(
                session, name=cell.name, nodeid=CATALOGUE_NODE + cell.name, cell=cell
            )
            for cell in selected
        ]


def _keep_shard(config: pytest.Config, items: list[pytest.Item], index: int, count: int) -> None:
    """Deal the tests like cards, sorted first so that a plugin which shuffles them does no harm."""

    def order(item: pytest.Item) -> tuple[str, str]:
        # A device's cells stay together, so that those of an absent one spread evenly.
        return getattr(getattr(item, "cell", None), "device", ""), item.nodeid

    kept = set(sorted(items, key=order)[index - 1 :: count])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def _no_match(keyword: str, inventory: Inventory) -> str:
    if inventory.catalogue:
        return f"-k {keyword!r} matches no operator, device or dtype; see `gradconform list`"
    return f"-k {keyword!r} matches no test"


def _no_cells(settings: Settings) -> str:
    if settings.dtypes:
        return f"no selected operator takes {' or '.join(settings.dtypes)}; see `gradconform list`"
    return "the installed catalogues hold no operator"
