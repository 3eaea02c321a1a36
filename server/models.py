"""The model's names, and its listing."""

from dataclasses import asdict
from datetime import date
from typing import Any

from ..engine.card import Card

ALIASES = ("jev-latest", "jev-preview")  # what the TypeSafe SDKs ask for by default


def served_names(card: Card) -> list[str]:
    name = card.conditions.model
    return list(dict.fromkeys([name, name.rpartition("/")[2], *ALIASES]))


def listing(card: Card, loaded: date) -> dict[str, Any]:
    """Checkpoints carry no release date and clients require one, so it is the day the server loaded the model."""
    notes = [f"{card.conditions.model}, served by oneread"]
    if not card.calibrated:
        notes.append("a chat model with uncalibrated probabilities")
    if card.conditions.dummy_weights:
        notes.append("random weights")
    entry = {
        "description": "; ".join(notes),
        "release_date": loaded.isoformat(),
        "fingerprint": card.conditions.fingerprint,
        **asdict(card),
    }
    return {"models": [{"name": name, **entry} for name in served_names(card)]}
