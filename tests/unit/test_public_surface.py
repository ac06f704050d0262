"""What is released must keep working. Lines may be added to public_surface.txt, and never changed or removed."""

import inspect
from pathlib import Path

import typer.main

import shardwise as sw
from shardwise.cli.app import build_app

PINNED = Path(__file__).with_name("public_surface.txt")


def arguments(name, function):
    """A line per argument, so that adding one at the end breaks nothing."""
    yield name
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = position if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name.lower()
        plain = each.default is None or isinstance(each.default, (bool, int, float, str, tuple))
        default = "required" if each.default is each.empty else repr(each.default) if plain else "optional"
        yield f"{name}({each.name}) {place} {default}"


def surface():
    yield from arguments("checkpoint.read_extra", sw.checkpoint.read_extra)
    for prefix, module in (("", sw), ("optim.", sw.optim), ("testing.", sw.testing)):
        for short in module.__all__:
            name, value = prefix + short, getattr(module, short)
            is_ours = getattr(value, "__module__", "").startswith("shardwise.") and short != "DataParallelMeshDims"
            if not is_ours or (inspect.isclass(value) and issubclass(value, (Exception, sw.UnshardHandle))):
                yield name
                continue
            yield from arguments(name, value)
            for member, attribute in vars(value).items() if inspect.isclass(value) else ():
                if not member.startswith("_") and isinstance(attribute, property):
                    yield f"{name}.{member}"
                elif not member.startswith("_") and isinstance(attribute, (classmethod, type(surface))):
                    yield from arguments(f"{name}.{member}", getattr(value, member))
    for name, command in typer.main.get_command(build_app([])).commands.items():
        yield from (f"shardwise {name} {flag}" for each in command.params for flag in each.opts)


def test_public_names_arguments_and_flags_are_the_pinned_ones():
    pinned, actual = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - actual, "this breaks programs that were written against a release"
    assert not actual - pinned, "add these to public_surface.txt, if they are meant to be public for good"
