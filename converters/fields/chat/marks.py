"""Compiles a chat template so that the text which it writes shows where the assistant's turns are.

If the template has `{% generation %}` blocks, those are the turns. Otherwise its loops are made to report which
message each piece of text is written for.
"""

import datetime
import json
from collections.abc import Iterator
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from converters.fields.chat.borders import END, PAUSE, RESUME, START
from converters.fields.chat.messages import ASSISTANT

_DATE = datetime.datetime(2024, 7, 26)
"""What a template gets as today, so that a conversion gives the same tokens on any day."""
_CAPTURING = (nodes.Macro, nodes.CallBlock, nodes.FilterBlock, nodes.AssignBlock)


def compile_marked(source: str) -> tuple[jinja2.Template, bool]:
    """The template, and whether it has `{% generation %}` blocks of its own."""
    environment = _environment()
    tree = environment.parse(source)
    has_blocks = any(each.name == "generation" for each in tree.find_all(nodes.Filter))
    if not has_blocks:
        _mark_loops(tree, is_inner=False)
    tree.set_environment(environment)
    return environment.from_string(tree), has_blocks


def _mark_loops(node: nodes.Node, is_inner: bool) -> None:
    """Makes each outermost loop write `END` as a round ends, and `START` as one for the assistant's message begins.

    A loop within it writes `PAUSE` and `RESUME` round a tool's result, which may lie inside a reply.
    """
    for name, children in node.iter_fields():
        if not isinstance(children, list):
            continue
        marked: list[Any] = []
        for child in children:
            marked.append(child)
            is_loop = isinstance(child, nodes.For)
            if isinstance(child, nodes.Stmt) and not isinstance(child, _CAPTURING) and not (is_loop and is_inner):
                _mark_loops(child, is_inner or is_loop)
            if is_loop:
                items, arguments = nodes.List(list(_items(child))), [nodes.Const(is_inner)]
                child.body.insert(0, nodes.Output([nodes.Filter(items, "round_begins", arguments, [], None, None)]))
                marked.append(nodes.Output([nodes.TemplateData(RESUME if is_inner else END)]))
        setattr(node, name, marked)
    node.set_lineno(node.lineno or 1)


def _items(loop: nodes.For) -> Iterator[nodes.Expr]:
    """What a round of a loop is about: its variables and, if it counts, the `messages[i]` that its body looks up."""
    target = loop.target
    names = [each.name for each in ([target] if isinstance(target, nodes.Name) else target.find_all(nodes.Name))]
    yield from (nodes.Name(name, "load") for name in names)
    lookups = {
        (each.node.name, each.arg.name)
        for each in loop.find_all(nodes.Getitem)
        if isinstance(each.node, nodes.Name) and isinstance(each.arg, nodes.Name) and each.arg.name in names
    }
    for sequence, index in sorted(lookups):
        yield nodes.Filter(nodes.Name(sequence, "load"), "item_at", [nodes.Name(index, "load")], [], None, None)


def _item_at(sequence: Any, index: Any) -> Any:
    return sequence[index] if isinstance(sequence, list) and type(index) is int and 0 <= index < len(sequence) else None


def _round_begins(items: list[Any], is_inner: bool) -> str:
    roles = [item.get("role") for item in items if isinstance(item, dict)]
    if is_inner:
        return RESUME + PAUSE if "tool" in roles or "ipython" in roles else RESUME
    return END + START if ASSISTANT in roles else END


class _Generation(jinja2.ext.Extension):
    """The tag with which transformers lets a template mark the assistant's turns."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.FilterBlock(body, nodes.Filter(None, "generation", [], [], None, None)).set_lineno(line)


def _environment() -> jinja2.Environment:
    """A sandbox with the settings, filters and functions that transformers gives to templates."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **keys: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **keys)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    environment.filters |= {
        "tojson": to_json,
        "generation": lambda text: f"{START}{text}{END}",
        "item_at": _item_at,
        "round_begins": _round_begins,
    }
    environment.globals.update(raise_exception=raise_exception, strftime_now=_DATE.strftime)
    return environment
