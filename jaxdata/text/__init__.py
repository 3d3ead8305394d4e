"""Turns text into ids, in one way for a conversion and for a prompt that is made later."""

from jaxdata.text.prompts import holds_only_prompts, prompt_encoder
from jaxdata.text.templates import parse_template

__all__ = ["holds_only_prompts", "parse_template", "prompt_encoder"]
