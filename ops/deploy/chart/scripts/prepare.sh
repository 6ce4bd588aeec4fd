# sh -c SCRIPT prepare FOLDER TARGET LINK: points LINK at a repository that this node can serve.
set -eu
folder=$1 target=$2 link=$3
repository=$folder/exported
[ -d "$repository" ] || echo "Waiting for the export job"
until [ -d "$repository" ]; do sleep 1; done

if [ "$target" = cuda ]; then
    # An engine runs only on the kind of GPU that built it. The first pod on each kind builds, and the others wait.
    gpus=$(nvidia-smi --query-gpu=name --format=csv,noheader)
    repository=$folder/built-for-$(echo "$gpus" | head -n 1 | tr -c 'A-Za-z0-9\n' -)
    exec 9>"$repository.lock"
    flock 9
    if [ ! -d "$repository" ]; then
        rm -rf "$repository.building"
        cp -R "$folder/exported" "$repository.building"
        ops build --repository "$repository.building"
        mv "$repository.building" "$repository"
    fi
fi
ln -sfn "$repository" "$link"
