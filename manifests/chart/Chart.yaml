apiVersion: v2
name: egress-proxy
description: Makes Kubernetes ExternalName Services work as TLS and HTTP aliases
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.30.0-0"
