"""Turns text into ids, in one way for a conversion and for a prompt that is made later."""

from jaxdata.text.prompts import prompt_encoder
from jaxdata.text.templates import parse_template

__all__ = ["parse_template", "prompt_encoder"]
