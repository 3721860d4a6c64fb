"""Describes what programs, plugins and scripts can be written against. Run it to print that as JSON."""

import dataclasses
import inspect
import json

import typer
from sample_reports import ALL

import qplug
import qplug.report
import qplug.testing
from qplug import cli, hookspecs


def parameters(function):
    """In order, as they are spelled: "name", "*, name" for a keyword, and "=default" after either."""
    return [
        ("*, " if each.kind is each.KEYWORD_ONLY else "")
        + each.name
        + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
        if not each.name.startswith("_")
    ]


def callables():
    found = {}
    for module in (qplug, qplug.report, qplug.testing):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            owners = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("qplug")]
            members = {key: each for kind in reversed(owners) for key, each in vars(kind).items()}
            has_own = inspect.isfunction(value) or dataclasses.is_dataclass(value)
            found[name] = parameters(value) if has_own else []
            for key, member in members.items():
                if inspect.isfunction(member) and (key[0] != "_" or (key == "__init__" and not has_own)):
                    found[f"{name}.{key}"] = parameters(member)
                elif isinstance(member, property) and key[0] != "_":
                    found[f"{name}.{key}"] = []
    return found


def hooks():
    return {name: parameters(hook) for name, hook in vars(hookspecs).items() if name.startswith("qplug_")}


def commands():
    def visit(name, command):
        yield name, sorted(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        for child, subcommand in getattr(command, "commands", {}).items():
            yield from visit(f"{name} {child}", subcommand)

    return dict(visit("qplug", typer.main.get_command(cli._app([*cli._COMMANDS, *cli._BENCHMARKS]))))


def report_fields():
    def paths(value, place):
        yield place
        if isinstance(value, dict):
            for key, item in value.items():
                yield from paths(item, f"{place}.{key}")
        elif isinstance(value, list):
            for item in value:
                yield from paths(item, place)

    documents = [json.loads(qplug.report.render(make(), "json")) for make in ALL]
    return {"report.json": sorted({path for each in documents for path in paths(each, "") if path})}


def surface():
    return {"callables": callables(), "hooks": hooks(), "commands": commands(), "files": report_fields()}


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
