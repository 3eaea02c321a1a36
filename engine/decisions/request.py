"""Parsing and checking a request, which is the same for Python, the command line and every HTTP dialect."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from .attachments import Attachments, MediaSource
from .controls import CONTROLS, parse_controls
from .errors import QuestionError, RequestError, malformed
from .questions import Box, Question, Score, Selection, ToText, Track, parse_question
from .signatures import may_be_a_file
from .unread import refuse_pixel_settings, refuse_unread_media
from .values import OBJECT, NotText

FIELDS = frozenset(("state", "questions", "images", "videos", "assets", "options", "priority", *CONTROLS))
OPTIONS = ("long_context", "pad_strips", "max_tokens", "priority", "escalate")


class RequestParser(NamedTuple):
    """The functions with which a model family parses a state and a question."""

    state: Callable[[Attachments, Any], str]
    question: Callable[[Any, ToText], Question]
    has_none_option: bool = False  # The family can add "None of the above" to a choice.
    check_fields: Callable[[Mapping[str, Any]], None] | None = None  # It refuses fields that others would ignore.


STANDARD = RequestParser(Attachments.state_text, parse_question)


@dataclass(frozen=True)
class Options:
    long_context: bool
    pad_strips: bool  # Pad very wide or tall images, because the models misplace boxes in them.
    max_tokens: float  # the caller's own cap on each question's prompt

    @classmethod
    def parse(cls, sent: Any) -> "Options":
        sent = {} if sent is None else sent
        if not isinstance(sent, OBJECT):
            raise RequestError("options must be an object", ("options",))
        refuse_unread_media(sent, OPTIONS, ("options",))
        if sent.get("escalate") is not None:  # A server takes it out before an engine sees the request.
            problem = "escalate needs a second model: start `oneread serve FIRST SECOND`, and send the request there"
            raise RequestError(problem, ("options", "escalate"))
        long_context, pad_strips = (_flag(sent, name) for name in ("long_context", "pad_strips"))
        cap = sent.get("max_tokens")
        if cap is not None and (type(cap) is not int or cap < 1):
            raise RequestError("max_tokens must be a whole number from 1 up", ("options", "max_tokens"))
        return cls(long_context, pad_strips, cap or math.inf)

    def token_limit(self, model_limit: Callable[[bool], int]) -> int:
        """Return the most tokens of one prompt: the model's limit for this request, or the caller's if lower."""
        return int(min(model_limit(self.long_context), self.max_tokens))


@dataclass(frozen=True)
class Request:
    state: str  # the state's text as the prompt shows it; empty if there is none
    media: Attachments
    types: dict[str, str | None]  # every question's id, in order, with its type as sent
    questions: dict[str, Question]  # the well-formed questions
    failures: dict[str, QuestionError]  # the other questions
    options: Options
    controls: dict[str, Any]  # only the controls that were sent

    @classmethod
    def parse(
        cls, fields: Mapping[str, Any], max_questions: int, folder: Path | None = None, parser: RequestParser = STANDARD
    ) -> "Request":
        """Parse the fields of a System One body. Unknown fields are ignored unless they hold media.

        Media may be given as paths only if there is a `folder`, from which relative paths start.
        """
        refuse_unread_media(fields, FIELDS)
        sent = _sent_questions(fields, max_questions)
        media = Attachments(fields, folder)
        state = _state(fields, media, parser)
        questions = {}
        failures = {}
        for name, question in sent.items():
            try:
                questions[name] = _question(name, question, media, parser)
            except NotText as error:
                failures[name] = malformed(f"the question is not text or strict JSON: {error}")
            except QuestionError as error:
                failures[name] = error
        if not failures:  # A malformed question may be the only one that refers to an asset.
            media.check_all_used()
        types = {name: _sent_type(question) for name, question in sent.items()}
        options = Options.parse(fields.get("options"))
        if parser.check_fields:
            parser.check_fields(fields)
        if media:
            refuse_pixel_settings(fields)
        return cls(state, media, types, questions, failures, options, parse_controls(fields))

    def with_only(self, names: Collection[str]) -> "Request":
        """Return the request without its other questions. The state stays exactly as it is."""
        kept = set(names)
        return replace(
            self,
            types={name: kind for name, kind in self.types.items() if name in kept},
            questions={name: question for name, question in self.questions.items() if name in kept},
            failures={name: failure for name, failure in self.failures.items() if name in kept},
        )

    def limited_to(self, types: Collection[str]) -> "Request":
        """Return the request with its Box and Track questions failed, unless their type is among `types`."""
        refused = {
            name: malformed(f"this model answers {', '.join(types)}, and not {kind}", f"{kind}_unsupported")
            for name, kind in self.types.items()
            if kind not in types and isinstance(self.questions.get(name), Box | Track)
        }
        if not refused:
            return self
        kept = {name: question for name, question in self.questions.items() if name not in refused}
        return replace(self, questions=kept, failures=self.failures | refused)

    def selections(self) -> dict[str, Selection]:
        """Return the questions that list options. For a model with no Box or Track, `limited_to` leaves no others."""
        return {name: question for name, question in self.questions.items() if isinstance(question, Selection)}

    def target(self, question: Box | Track) -> MediaSource:
        """Return the image or video that the question looks in."""
        _, mentioned = self.media.pieces(question.instructions)
        if isinstance(question, Box) and question.at is None:
            images = set(mentioned or self.media.images)
            if not images:
                raise malformed("a box question needs an image, or a video and a time in 'at'", "box_needs_image")
            if len(images) > 1:
                raise malformed(
                    f"there are {len(images)} images to look in: refer to one in the instructions",
                    "box_target_ambiguous",
                )
            return images.pop()
        if mentioned:
            raise malformed("a question about a video's moments cannot show an image", "question_images_unsupported")
        if len(self.media.videos) != 1:
            reason = "video_target_ambiguous" if self.media.videos else "video_needed"
            raise malformed(f"the question needs exactly one video, and there are {len(self.media.videos)}", reason)
        return self.media.videos[0]


def check_question_count(fields: Mapping[str, Any], limit: int) -> None:
    sent = fields.get("questions")
    if isinstance(sent, (dict, list, Mapping)) and len(sent) > limit:
        raise RequestError(
            f"the request has {len(sent)} questions, over the limit of {limit}", ("questions",), limit=limit
        )


def _state(fields: Mapping[str, Any], media: Attachments, parser: RequestParser) -> str:
    if "state" not in fields and not (media.images or media.videos):
        raise RequestError("the request has no state", ("state",))
    try:
        return parser.state(media, media.extract_parts(fields.get("state"), ("state",)))
    except NotText as error:
        raise RequestError(f"the state is not text or strict JSON: {error}", ("state",)) from error


def _question(name: str, sent: Any, media: Attachments, parser: RequestParser) -> Question:
    if _is_all_text(sent):
        return parser.question(sent, media.marked_text)
    fields = {field: _extract_from_field(name, field, value, media) for field, value in sent.items()}
    question = parser.question(fields, media.marked_text)
    levels = sent.get("criteria")
    if isinstance(question, Score) and isinstance(levels, list | tuple):
        return replace(question, levels=tuple(levels))  # The legend returns the levels as they were sent.
    return question


def _is_all_text(question: Any) -> bool:
    """Return whether a question surely holds no file. Most are plain strings, and skip the slower search."""
    if not isinstance(question, OBJECT):
        return True
    for field, value in question.items():
        if value is None or type(value) is str:
            continue
        if field != "criteria" or type(value) not in (dict, list):
            return False
        for description in value.values() if type(value) is dict else value:
            if description is not None and (type(description) is not str or may_be_a_file(description)):
                return False
    return True


def _extract_from_field(name: str, field: str, value: Any, media: Attachments) -> Any:
    """Return one field of a question, with the files in it turned into assets."""
    location = ("questions", name, field)
    if field in ("criteria", "options"):
        return media.extract_parts(dict(value) if isinstance(value, OBJECT) else value, location, keep_keys=True)
    return media.extract_parts(value, location) if field in ("instructions", "question") else value


def _flag(options: Mapping[str, Any], name: str) -> bool:
    flag = options.get(name)
    if flag is not None and not isinstance(flag, bool):
        raise RequestError(f"{name} must be true or false", ("options", name))
    return bool(flag)


def _sent_type(question: Any) -> str | None:
    kind = question.get("type") if isinstance(question, OBJECT) else None
    return kind if isinstance(kind, str) else None


def _sent_questions(fields: Mapping[str, Any], limit: int) -> Mapping[str, Any]:
    sent = fields.get("questions")
    if not isinstance(sent, OBJECT) or not sent:
        raise RequestError("questions must map at least one id to a question", ("questions",))
    check_question_count(fields, limit)
    if not all(isinstance(name, str) and name for name in sent):
        raise RequestError("question ids must be nonempty strings", ("questions",))
    return sent
