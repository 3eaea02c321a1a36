"""The model's names, and its listing."""

from dataclasses import asdict
from datetime import date, datetime, time
from typing import Any

from ..engine.card import Card

ALIASES = ("jev-latest", "jev-preview", "gpt-6-luna")  # what TypeSafe's and OpenAI's callers ask for
SCHEMA_VERSION = "5.0"  # of vllm-sr's contract


def served_names(card: Card, chosen: str | None) -> list[str]:
    """The first is the one that responses give."""
    return list(dict.fromkeys([chosen or card.name, card.name, card.name.rpartition("/")[2], *ALIASES]))


def listing(card: Card, names: list[str], loaded: date) -> dict[str, Any]:
    """Checkpoints carry no release date and clients require one, so it is the day the server loaded the model."""
    notes = [f"{card.name}, served by oneread"]
    if not card.calibrated:
        notes.append("a chat model with uncalibrated probabilities")
    if card.conditions.dummy_weights:
        notes.append("random weights")
    facts = asdict(card)
    limits = {name: facts.pop(name) for name in list(facts) if name.startswith("max_")}
    entry = {
        "description": "; ".join(notes),
        "release_date": loaded.isoformat(),
        "version": SCHEMA_VERSION,
        "features": card.question_types,
        "fingerprint": card.conditions.fingerprint,
        "card": facts | {"presets": [], "limits": limits},
    }
    created = int(datetime.combine(loaded, time()).timestamp())
    return {
        "models": [{"name": name, **entry} for name in names],
        "object": "list",
        "data": [{"id": name, "object": "model", "created": created, "owned_by": "oneread"} for name in names],
    }
