apiVersion: v2
name: turnbridge
description: Warm pools of sandboxed agent hosts, their manager, and an optional A2A gateway
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
