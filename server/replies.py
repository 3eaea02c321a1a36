"""JSON replies, and the error bodies that System One clients read."""

import json
from typing import Any

from fastapi import Response

from ..engine.decisions.errors import QuestionError, RequestError

STATUS = {"invalid_request": 422, "invalid_question": 422, "max_length_exceeded": 400, "invalid_model_output": 500}


def json_reply(content: Any, status: int = 200) -> Response:
    # ASCII escapes let any id that JSON can spell come back as it was sent.
    return Response(json.dumps(content, separators=(",", ":")), status, media_type="application/json")


def error_reply(status: int, code: str, message: str) -> Response:
    return json_reply({"detail": message, "code": code, "message": message}, status)


def refusal(error: RequestError) -> Response:
    status, message = STATUS[error.code], str(error)
    detail: Any = message
    if status == 422:
        detail = [{"loc": ["body", *error.location], "msg": message, "type": error.code}]
    elif error.code == "max_length_exceeded":
        detail = {"error_type": "max_tokens_exceeded", "message": message}
    body = {"detail": detail, "code": error.code, "message": message, "reason": error.reason, "limit": error.limit}
    if isinstance(error, QuestionError):
        body |= {"code": "question_failed", "question_error": error.code, "question": error.location[-1]}
    return json_reply({key: value for key, value in body.items() if value is not None}, status)
