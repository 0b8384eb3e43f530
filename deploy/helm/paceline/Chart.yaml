apiVersion: v2
name: paceline
description: A serving cluster for mixture-of-experts language models
type: application
version: 0.2.0
appVersion: 0.2.0
# The preStop hook uses the sleep action.
kubeVersion: ">=1.30.0-0"
