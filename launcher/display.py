"""Answers as a table for a terminal."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

SHOWN_OPTIONS = 4


def answers_table(response: Mapping[str, Any]) -> Table:
    read, generated = response["usage"]["input_tokens"], response["usage"]["output_tokens"]
    caption = _literal(f"{response['model']}, {read} tokens" + (f", and {generated} of thought" if generated else ""))
    table = Table("Question", "Answer", "Confidence", "Probabilities", box=box.SIMPLE_HEAD, caption=caption)
    for name, answer in response["answers"].items():
        confidence = f"{answer['confidence']:.2f}" if "confidence" in answer else ""
        verdict, detail = _summary(answer)
        table.add_row(*map(_literal, (name, verdict, confidence, detail)))
        if thought := answer.get("details", {}).get("thought", {}).get("text"):
            table.add_row("", "", "", Text("\n", style="dim").join(map(_literal, thought.split("\n"))))
    return table


def _summary(answer: Mapping[str, Any]) -> tuple[str, str]:
    if "error" in answer:
        return answer["error"], answer["message"]
    if answer["type"] == "noul":
        return "yes" if answer["noul"] > 0.5 else "no", f"yes {answer['noul']:.2f}"
    if answer["type"] == "box":
        edges = ", ".join(f"{edge} {place:.3f}" for edge, place in answer["box"].items())
        return f"at {answer['time']} s" if "time" in answer else "box", edges
    if answer["type"] == "track":
        seen = [str(moment["time"]) for moment in answer["track"] if moment["visible"] >= 0.5]
        return (
            f"visible in {len(seen)} of {len(answer['track'])} moments",
            f"{seen[0]} s to {seen[-1]} s" if seen else "",
        )
    ranked = sorted(answer["probabilities"].items(), key=lambda option: -option[1])[:SHOWN_OPTIONS]
    if answer["type"] == "choice":
        return "None of the above" if answer["choice"] is None else answer["choice"], ", ".join(
            f"{key} {p:.2f}" for key, p in ranked
        )
    verdict = f"{answer['score']:.2f} of {len(answer['legend']) - 1}"
    return verdict, ", ".join(f"{answer['legend'][level]} {p:.2f}" for level, p in ranked)


def _literal(text: str) -> Text:
    """Neither Rich nor the terminal may take a caller's text for markup or control codes."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text))
