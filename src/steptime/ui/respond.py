"""From the page's request to its reply. The local server and the exported site both call `respond`."""

import json
import logging
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, ValidationError

from steptime.formats.configs.read import TOOLS
from steptime.spec.errors import SteptimeError
from steptime.ui.answer import describe_answer
from steptime.ui.chart import describe_chart
from steptime.ui.dropped import describe_file
from steptime.ui.extras import describe_assumptions, describe_remedies
from steptime.ui.fields import field_at_fault, read_fields
from steptime.ui.tabs import TABS

_DESCRIBERS = {"answer": describe_answer, "remedies": describe_remedies, "assumptions": describe_assumptions}


class PageRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    ask: Literal["answer", "remedies", "assumptions", "chart", "file"]
    kind: Literal[*TABS]  # type: ignore[valid-type]
    #: As typed, and so as in the URL. Beside the case's fields it may hold `unmodelled`, which a dropped config sets.
    fields: dict[str, str]
    #: For a chart, the first bar that is still wanted.
    start: int = Field(default=0, ge=0)
    file_name: str = Field(default="the pasted config", min_length=1, max_length=255)
    file_bytes: Base64Bytes = b""
    tool: Literal[*TOOLS] | None = None  # type: ignore[valid-type]


def respond(request_json: str) -> str:
    """The reply, as JSON on one line. That to bad input holds `error`, with a message and the field at fault."""
    try:
        request = PageRequest.model_validate_json(request_json)
    except ValidationError as error:
        return error_reply(f"this is not a request that the page makes: {error.errors()[0]['msg']}")
    with TemporaryDirectory(prefix="steptime-") as scratch:
        try:
            reply = json.dumps(_reply(request, Path(scratch)), allow_nan=False)
        except SteptimeError as error:
            reply = error_reply(str(error), field_at_fault(error, request.kind, request.fields))
        except Exception as error:
            # The page must outlive a bug that one case meets.
            logging.getLogger("steptime").exception("could not answer %.2000s", request_json)
            reply = error_reply(f"steptime failed on this input, which is a bug: {error!r}")
        # Commands and messages name a pasted model by its file alone.
        return reply.replace(json.dumps(scratch + os.sep).strip('"'), "")


def error_reply(message: str, field: str | None = None) -> str:
    return json.dumps({"error": {"message": message, "field": field}})


def _reply(request: PageRequest, scratch: Path) -> dict[str, Any]:
    if request.ask == "file":
        return describe_file(request.file_bytes, request.file_name, request.tool, request.kind, request.fields, scratch)
    asked = read_fields(request.kind, request.fields, scratch)
    return describe_chart(asked, request.start) if request.ask == "chart" else _DESCRIBERS[request.ask](asked)
