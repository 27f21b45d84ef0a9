# A Ray driver must run in its raylet's container, so no kubelet restarts this one.
while :; do
  if (: <"/dev/tcp/$POD_IP/6380") 2>/dev/null; then
    warmgate serve -c /etc/warmgate/warmgate.yaml --ray-address "$POD_IP:6379" --no-gateways
    echo "The controller ended with status $?. Starting it again."
  fi
  sleep 1
done &
