"""What a gateway tells Triton about whose request it is sending."""

import json
import math
from dataclasses import asdict, dataclass, fields

from .errors import InvalidRequestError
from .fields import NAME_PATTERN

# The name of SDTRITON_API_KEY. It also stands for the callers of a server with no keys, and of Triton's own ports.
DEFAULT_KEY = "default"
# The request parameter that holds a Caller, as JSON.
CALLER_PARAMETER = "caller"


@dataclass(frozen=True)
class Caller:
    """The defaults are for a request that came straight to Triton, through no gateway."""

    # The name of the API key. Each key has job ids of its own, and a share of the device by its weight.
    key: str = DEFAULT_KEY
    weight: float = 1
    # Whether it is a stored job, for which nobody is waiting.
    is_stored: bool = False
    # The id under which a gateway logs the request.
    request_id: str | None = None
    # The W3C trace context of the gateway's span.
    traceparent: str | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def as_parameters(self) -> dict[str, str | int]:
        return {CALLER_PARAMETER: self.to_json()}

    @classmethod
    def from_json(cls, text: str) -> "Caller":
        try:
            given = json.loads(text)
            # A later gateway may send more.
            caller = cls(**{each.name: given[each.name] for each in fields(cls) if each.name in given})
            if NAME_PATTERN.fullmatch(caller.key) and 0 < caller.weight < math.inf:
                return caller
        except (TypeError, ValueError):
            pass
        raise InvalidRequestError(f"the parameter {CALLER_PARAMETER} is for gateways to set; leave it out")

    @classmethod
    def from_parameters(cls, parameters: str) -> "Caller":
        """Takes all of a Triton request's parameters, as JSON."""
        return cls.from_json(json.loads(parameters).get(CALLER_PARAMETER, "{}"))
