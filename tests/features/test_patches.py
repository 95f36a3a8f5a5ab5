import functools
import importlib
import importlib.util
import itertools
import sys

import pytest

from fsdp_factory import PatchManager, PlanError

FILES = {
    "toy/__init__.py": "",
    "toy/core.py": """
        import functools

        LIMIT = 1

        def greet():
            return "hello"

        class Base:
            def plain(self):
                return "base"

            @staticmethod
            def static():
                return "base"

            @classmethod
            def of_class(cls):
                return "base"

            @property
            def attribute(self):
                return "base"

            @functools.cached_property
            def cached(self):
                return "base"

        class Child(Base):
            pass
    """,
    "toy/user.py": "from toy.core import greet, greet as renamed\nONE = 1",
    "toy/late.py": "from toy.core import greet as renamed",
    "toy/fix.py": """
        from toy.core import greet as original

        def helper():
            return original()

        def louder():
            return helper() + "!"
    """,
    "toy/needy.py": "import toy_absent.ops",
}


@pytest.fixture
def toy(write):
    write(FILES)
    importlib.import_module("toy.user")
    return sys.modules["toy"]


def adding(suffix):
    return lambda function: lambda *args: function(*args) + suffix


def test_every_name_is_reached_and_restored(toy):
    original, patches = toy.core.greet, PatchManager()
    patches.register_patch("toy.core.greet", new := lambda: "new")
    patches.register_patch("toy.core.LIMIT", 2)
    assert toy.core.greet is original
    patches.apply_patches()
    late = importlib.import_module("toy.late")
    assert toy.core.greet is toy.user.greet is toy.user.renamed is late.renamed is new
    assert (toy.core.LIMIT, toy.user.ONE) == (2, 1)
    patches.remove_patches()
    assert toy.core.greet is toy.user.greet is toy.user.renamed is late.renamed is original
    assert (toy.core.LIMIT, patches.list_patches()) == (1, [])


def test_a_replacement_keeps_its_own_way_to_the_original(toy):
    fix, patches = importlib.import_module("toy.fix"), PatchManager()
    louder = fix.louder
    patches.register_patch("toy.core.greet", louder)
    with patches:
        assert toy.user.greet() == "hello!"
    assert (fix.louder, toy.user.greet()) == (louder, "hello")


@pytest.mark.parametrize("owner", ["Base", "Child"])
@pytest.mark.parametrize("name", ["plain", "static", "of_class", "attribute", "cached"])
def test_methods_keep_their_kind(toy, owner, name):
    def value(cls):
        found = getattr(cls(), name)
        return found() if callable(found) else found

    before = [dict(vars(cls)) for cls in (toy.core.Base, toy.core.Child)]
    with PatchManager() as patches:
        patches.register_wrapper(path := f"toy.core.{owner}.{name}", adding("+"))
        patches.apply_patches()
        assert (value(toy.core.Base), value(toy.core.Child)) == (
            "base+" if owner == "Base" else "base",
            "base+",
        )
        patches.register_patch(path, lambda *args: f"{len(args)} bound")
        patches.apply_patches()
        assert value(toy.core.Child) == f"{int(name != 'static')} bound+"
    assert [dict(vars(cls)) for cls in (toy.core.Base, toy.core.Child)] == before


def test_wrappers_stack_in_order_and_apply_once(toy):
    patches, first = PatchManager(), adding("1")
    for wrapper in (first, adding("2"), first):
        patches.register_wrapper("toy.core.greet", wrapper)
    assert str(patches.list_patches()[0]).endswith("(not applied)")
    patches.apply_patches()
    installed = toy.core.greet
    patches.apply_patches()
    assert (toy.core.greet, installed()) == (installed, "hello12")
    assert [(patch.path, patch.applied) for patch in patches.list_patches()] == [("toy.core.greet", True)]


def test_a_second_replacement_needs_force(toy):
    patches, other = PatchManager(), PatchManager()
    patches.register_patch("toy.core.greet", lambda: "first")
    with pytest.raises(RuntimeError, match="force_patch"):
        patches.register_patch("toy.core.greet", lambda: "second")
    patches.register_patch("toy.core.greet", lambda: "forced", force_patch=True)
    patches.apply_patches()
    other.register_patch("toy.user.renamed", lambda: "by another name")
    with pytest.raises(PlanError, match="already replaced"):
        other.apply_patches()
    assert toy.user.renamed() == "forced"


@pytest.mark.parametrize("order", list(itertools.permutations("abc")), ids="".join)
def test_managers_come_off_in_any_order(toy, order):
    original, managers = toy.core.greet, {letter: PatchManager() for letter in "abc"}
    for letter, manager in managers.items():
        manager.register_wrapper("toy.core.greet", adding(letter))
        manager.apply_patches()
    for letter in order:
        managers.pop(letter).remove_patches()
        assert toy.user.renamed() == "hello" + "".join(managers)
    assert toy.core.greet is original


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("toy.core.great", "Did you mean 'greet'"),
        ("toy.core.Base.plane", "Did you mean 'plain'"),
        ("toy.cord.greet", "Did you mean 'core'"),
        ("toy_absent.run", "create_dummy=True"),
        ("toy.needy.run", "importing toy.needy failed"),
        ("builtins.int.bit_length", "cannot be patched"),
    ],
)
def test_a_bad_path_applies_nothing(toy, path, words):
    patches = PatchManager()
    patches.register_patch("toy.core.greet", lambda: "new")
    patches.register_patch(path, lambda: None)
    with pytest.raises(PlanError, match=words):
        patches.apply_patches()
    assert toy.user.greet() == "hello"


def test_dummies_let_a_module_import_and_then_vanish(toy):
    patches = PatchManager()
    patches.register_patch("toy_absent.ops.run", create_dummy=True)
    patches.register_patch("toy.extra.run", lambda: "made up", create_dummy=True)
    for _ in range(2):
        with patches:
            importlib.import_module("toy.needy")
            assert importlib.util.find_spec("toy_absent")
            assert toy.extra.run() == "made up"
            with pytest.raises(RuntimeError, match="is a dummy"):
                sys.modules["toy_absent"].ops.run()
        assert not {"toy_absent", "toy_absent.ops", "toy.extra"} & sys.modules.keys()
        assert not hasattr(toy, "extra")


def test_mindspeeds_wrappers_by_name_are_pointed_out(caplog):
    def greet_wrapper(function):
        return function

    PatchManager().register_patch("toy.core.greet", greet_wrapper)
    assert "use register_wrapper" in caplog.text


def test_a_hidden_submodule_and_a_cached_property(toy, write):
    write({"toy_pack/__init__.py": "from .run import run", "toy_pack/run.py": "def run(): return 1"})
    with PatchManager() as patches:
        patches.register_patch("toy_pack.run.run", lambda: 2)
        patches.register_patch("toy.core.Base.cached", functools.cached_property(lambda self: 3))
        patches.apply_patches()
        assert (sys.modules["toy_pack"].run(), toy.core.Base().cached) == (2, 3)
