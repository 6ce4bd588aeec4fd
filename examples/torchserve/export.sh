#!/bin/sh
# After the move: the handler's constants. Run it as `sh export.sh ./my-model`; further flags go to `ops export`.
exec ops export --name painting --hooks "$(dirname "$0")/hooks.py" \
    --prompt "a watercolour painting, soft light" --negative-prompt "blurry, text" \
    --strength 0.6 --steps 20 --guidance-scale 7 --model "$@"
