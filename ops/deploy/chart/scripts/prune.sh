# sh -c SCRIPT prune VOLUME RELEASE TIME [EXPORT...]: removes the release's other exports. TIME is that of the list.
# Releases may share a volume, so each marks the exports that it uses, and only one with no mark left is removed.
set -eu
cd "$1"
release=$2 time=$3
shift 3
for name; do
    mkdir -p "$name/used-by"
    touch "$name/used-by/$release"
done

# `helm rollback` runs an old job again, whose list lacks what is served now.
[ "$time" -gt "$(cat "pruned-by-$release" 2>/dev/null || echo 0)" ] || exit 0
echo "$time" > "pruned-by-$release"

for mark in */used-by/"$release"; do
    name=${mark%%/*}
    case " $* " in *" $name "*) continue ;; esac
    rm "$mark"
    # Renamed first, so that half an export is never taken for a whole one.
    if rmdir "$name/used-by" 2>/dev/null; then mv "$name" "$name.$time.removing"; fi
done
# A file that NFS still holds open goes at the next deploy.
rm -rf ./*.removing || true
