ulimit -n 65536 2>/dev/null || ulimit -n hard
# KubeRay's command line holds quotes and variables.
eval "exec $KUBERAY_GEN_RAY_START_CMD ${WARMGATE_RAY_LABELS:+--labels=$WARMGATE_RAY_LABELS}"
