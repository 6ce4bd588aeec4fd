"""Lists the LoRAs that a key may name in its requests to a pipeline."""

import json

from ..client.caller import Caller
from ..client.encoding import encode_text
from .keys.limits import visible_loras
from .replicas.pool import ReplicaPool
from .store.keys import ApiKey


async def list_loras(pool: ReplicaPool, key: ApiKey, pipeline: str) -> list[str]:
    pipelines = await pool.recent_pipelines()
    # A replica of the last release doesn't know the action.
    if pipeline in pipelines and not pipelines[pipeline].get("lora_rank"):
        return []
    outputs = await pool.query_jobs_model(pipeline, {"action": encode_text("loras")}, Caller())
    return visible_loras(key, json.loads(outputs["info"][0, 0])["loras"])
