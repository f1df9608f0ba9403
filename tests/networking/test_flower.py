"""A failure here means that Flower changed a private name, which only one module may use."""

import re
from pathlib import Path

import fedmaf_flwr
from fedmaf_flwr.networking import flower

PUBLIC_MODULES = re.compile(
    r"flwr\.(app|client|clientapp|common|serverapp(\.(strategy|exception))?)"
)
ROOT = Path(fedmaf_flwr.__file__).parents[1]


def test_flower_private_names_in_use_exist():
    link, source = flower.SuperLink(), Path(flower.__file__).read_text(encoding="utf-8")
    owners = {
        r"\._?state\.": link.state,
        r"\._store\.": link.state.object_store,
        r"\binflatable_object\.": flower.inflatable_object,
        r"\binflatable_protobuf_utils\.": flower.inflatable_protobuf_utils,
        r"\bfleet_pb2\.": flower.fleet_pb2,
    }
    for prefix, owner in owners.items():
        names = set(re.findall(rf"(?<!app){prefix}(\w+)", source))
        assert names, prefix
        assert [name for name in names if not hasattr(owner, name)] == []
    assert flower.ROUTES.keys() <= link.app.openapi()["paths"].keys()


def test_flower_private_modules_are_imported_only_by_adapters():
    importers = {
        path.relative_to(ROOT).as_posix()
        for package in ("fedmaf_flwr", "clients", "strategies")
        for path in (ROOT / package).rglob("*.py")
        for module in re.findall(
            r"^ *(?:from|import) (flwr[\w.]*)", path.read_text(encoding="utf-8"), re.MULTILINE
        )
        if not PUBLIC_MODULES.fullmatch(module)
    }
    assert importers <= {"fedmaf_flwr/networking/flower.py", "fedmaf_flwr/simulation/runtime.py"}
