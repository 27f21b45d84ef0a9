# Under Ray's autoscaler, KubeRay sets restartPolicy: Never, and watches only Ray's container.
trap 'kill $child 2>/dev/null; wait $child; exit' TERM
while :; do
  "$@" &
  child=$!
  wait $child
  echo "$1 $2 ended with status $?. Starting it again."
  sleep 1
done
