controller=$1 unready=$2 drain=$3 role=$4
# If all pods end at once, replicas must stay in rotation for as long as gateways accept.
sleep $((unready + 1))
# Without a controller, nobody knows when the requests have finished.
warmgate drain "$POD_IP" --leaving --controller "$controller" || [ "$role" = head ] ||
  sleep $((SECONDS < unready + drain ? unready + drain - SECONDS : 0))
