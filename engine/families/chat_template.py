"""A checkpoint's tokenizer and chat template, as transformers loads them."""

from ...errors import StartupError
from ..model.checkpoint import Checkpoint
from .tokenizer import PromptTokenizer

MESSAGE = "\x00message\x00"  # stands for the user's message while the template is rendered


def load_template(checkpoint: Checkpoint, system: str | None = None) -> tuple[PromptTokenizer, str, str]:
    """The tokenizer, and the template's text before and after a user's message. Jinja runs once, in its sandbox."""
    from transformers import AutoTokenizer  # slow to import, and d3 does not need it

    checkpoint.path("tokenizer.json")
    turns = {"system": system, "user": MESSAGE}
    try:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        rendered = tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns.items() if content],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            strftime_now=lambda _: "",  # a prompt that held today's date would change the answers daily
        )
        opening, closing = str(rendered).split(MESSAGE)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        also = "" if checkpoint.has("decision_config.json") else "no decision_config.json, and "
        raise StartupError(f"{checkpoint.name} has {also}no tokenizer with a usable chat template: {cause}") from error
    return PromptTokenizer(tokenizer.backend_tokenizer), opening, closing
