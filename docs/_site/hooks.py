"""MkDocs hooks: the README is the site's first page, and the reference of the configs is written from their models.

A line such as `@keys jaxdata.plan.config:PipelineConfig` becomes the keys of that model and of all models inside it.
`@presets` becomes every preset with its options. The text comes from the docstrings.
"""

import inspect
import json
import pkgutil
import re
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import griffe
import pydantic
import pydantic_core
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[2]
TOP_PAGES = {"README.md": "index.md", "CHANGELOG.md": "CHANGELOG.md", "CONTRIBUTING.md": "CONTRIBUTING.md"}
_TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "true or false", Path: "path"}

_sources = griffe.GriffeLoader(search_paths=[ROOT])


def on_files(files: Files, config: Any) -> Files:
    """Adds the pages that lie at the top of the repository, whose links begin with `docs/`."""
    for name, page in TOP_PAGES.items():
        text = (ROOT / name).read_text().replace("](docs/", "](").replace("](README.md", "](index.md")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = re.sub(r"(?m)^@keys (.+)$", lambda line: "\n\n".join(_models(line[1].split())), markdown)
    return re.sub(r"(?m)^@presets$", lambda _: "\n\n".join(_presets()), markdown)


def _models(names: list[str]) -> Iterator[str]:
    """Each name is that of a model, or of a dict of models by the key that a config has for them."""
    waiting: dict[type[pydantic.BaseModel], str] = {}
    for found in map(pkgutil.resolve_name, names):
        waiting |= {each: f"`{key}`" for key, each in found.items()} if isinstance(found, Mapping) else {found: ""}
    described: set[tuple[type, str]] = set()
    models = list(waiting)
    for model in models:  # grows as inner models are found
        yield f"## {waiting[model] or _title(model)}"
        yield inspect.cleandoc(model.__doc__ or "")
        repeated = []
        for name, field in model.model_fields.items():
            key = field.alias or name
            owner = next(each for each in model.__mro__ if name in vars(each).get("__annotations__", ()))
            if (owner, name) in described:
                repeated.append(f"`{key}`")
                continue
            described.add((owner, name))
            default = inspect.Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)
            yield _definition(key, field.annotation, default, _attribute_docstring(owner, name))
            for inner in _inner_models(field.annotation):
                if inner not in waiting:
                    waiting[inner] = f"`{key}`"
                    models.append(inner)
        if repeated:
            yield f"It also takes {', '.join(repeated)}, which are described above."


def _presets() -> Iterator[str]:
    from jaxdata.layouts import PRESETS

    for name, preset in PRESETS.items():
        yield f"## `{name}`"
        yield inspect.getdoc(preset) or ""
        for option in list(inspect.signature(preset).parameters.values())[1:]:
            yield "- " + _definition(option.name, option.annotation, option.default, "")


def _title(model: type) -> str:
    return re.sub(r"(?<=.)([A-Z])", r" \1", model.__name__).capitalize()


def _definition(key: str, annotation: Any, default: Any, text: str) -> str:
    if default is inspect.Parameter.empty:
        given = "required"
    elif isinstance(default, pydantic.BaseModel) or default in (None, (), {}):
        given = "optional"
    else:
        given = f"default `{json.dumps(pydantic_core.to_jsonable_python(default))}`"
    head = f"**`{key}`** ({'; '.join(filter(None, (_type_name(annotation), given)))})"
    return head + ("\n:   " + text.replace("\n", "\n    ") if text else "")


def _attribute_docstring(model: type, name: str) -> str:
    package = model.__module__.partition(".")[0]
    if package not in _sources.modules_collection:
        _sources.load(package)
    docstring = _sources.modules_collection[f"{model.__module__}.{model.__qualname__}.{name}"].docstring
    return docstring.value if docstring else ""


def _inner_models(annotation: Any) -> Iterator[type[pydantic.BaseModel]]:
    """The models in a type, but for a layout's parts, which have a page of their own."""
    if inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel) and annotation.__name__ != "Part":
        yield annotation
    for each in typing.get_args(annotation):
        yield from _inner_models(each)


def _type_name(annotation: Any) -> str:
    """A type as one who writes YAML thinks of it. It is empty where the type says nothing."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _type_name(arguments[0])
    if origin is typing.Literal:
        return " or ".join(f"`{each if isinstance(each, str) else json.dumps(each)}`" for each in arguments)
    if origin in (typing.Union, types.UnionType):
        names = [_type_name(each) for each in arguments if each is not types.NoneType]
        return " or ".join(dict.fromkeys(filter(None, names)))
    kind = origin or annotation
    if inspect.isclass(kind) and issubclass(kind, Mapping | pydantic.BaseModel):
        return "mapping"
    return "list" if kind in (tuple, list) else _TYPE_NAMES.get(kind, "")
