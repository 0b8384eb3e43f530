"""Stand-ins for the definitions of LeaderWorkerSet, InferencePool, KEDA and Prometheus' kinds.

They declare only the fields that the chart uses, under the names and types of those projects' Go
APIs, so the API server refuses any other. Check a new field against its project before adding it.
"""

COUNT = {"x-kubernetes-int-or-string": True}
LABELS = {"type": "object", "additionalProperties": {"type": "string"}}
# The tests submit it as a Pod, which checks far more than a schema would.
POD = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}

# A group under k8s.io is refused without it.
_UNDER_K8S_IO = {"api-approved.kubernetes.io": "https://example.com"}

SPECS = {
    ("leaderworkerset.x-k8s.io", "v1", "LeaderWorkerSet"): {
        "replicas": int,
        "startupPolicy": {"LeaderCreated", "LeaderReady"},
        "rolloutStrategy": {
            "type": {"RollingUpdate"},
            "rollingUpdateConfiguration": {"maxSurge": COUNT, "maxUnavailable": COUNT},
        },
        "leaderWorkerTemplate": {
            "size": int,
            "restartPolicy": {"RecreateGroupOnPodRestart", "None"},
            "leaderTemplate": POD,
            "workerTemplate": POD,
        },
    },
    ("inference.networking.k8s.io", "v1", "InferencePool"): {
        "selector": {"matchLabels": LABELS},
        "targetPorts": [{"number": int}],
        "endpointPickerRef": {"name": str, "port": {"number": int}},
    },
    ("keda.sh", "v1alpha1", "ScaledObject"): {
        "scaleTargetRef": {"apiVersion": str, "kind": str, "name": str},
        "minReplicaCount": int,
        "maxReplicaCount": int,
        "advanced": {
            "horizontalPodAutoscalerConfig": {
                "behavior": {"scaleDown": {"stabilizationWindowSeconds": int}}
            }
        },
        "triggers": [
            {
                "type": {"prometheus"},
                "metricType": {"AverageValue", "Value"},
                "metadata": {"serverAddress": str, "query": str, "threshold": str},
            }
        ],
    },
    ("monitoring.coreos.com", "v1", "PodMonitor"): {
        "jobLabel": str,
        "podTargetLabels": [str],
        "selector": {"matchLabels": LABELS},
        "podMetricsEndpoints": [
            {
                "port": str,
                "path": str,
                "interval": str,
                "scheme": {"http", "https"},
                "tlsConfig": {"serverName": str, "ca": {"secret": {"name": str, "key": str}}},
            }
        ],
    },
    ("monitoring.coreos.com", "v1", "PrometheusRule"): {
        "groups": [
            {
                "name": str,
                "interval": str,
                "rules": [
                    {
                        "alert": str,
                        "record": str,
                        "expr": str,
                        "for": str,
                        "labels": LABELS,
                        "annotations": LABELS,
                    }
                ],
            }
        ]
    },
}


def schema(shape):
    """A set is an enumeration, a list holds its items' shape, and a dict has just those fields."""
    if shape in (COUNT, LABELS, POD):
        return shape
    if isinstance(shape, set):
        return {"type": "string", "enum": sorted(shape)}
    if isinstance(shape, list):
        return {"type": "array", "items": schema(shape[0])}
    if isinstance(shape, dict):
        return {"type": "object", "properties": {name: schema(of) for name, of in shape.items()}}
    return {"type": {int: "integer", str: "string"}[shape]}


def definition(group, version, kind):
    plural = f"{kind.lower()}s"
    fields = {"openAPIV3Schema": schema({"spec": SPECS[group, version, kind]})}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": _UNDER_K8S_IO},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": fields}],
        },
    }


DEFINITIONS = [definition(*key) for key in SPECS]
