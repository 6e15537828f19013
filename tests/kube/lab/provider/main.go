// The real Kubernetes provider as a Pulumi plugin. Its own main package embeds generated files that its Go module
// lacks; only code generation and `pulumi convert` read them, so empty ones serve.
package main

import "github.com/pulumi/pulumi-kubernetes/provider/v4/pkg/provider"

func main() {
	provider.Serve("kubernetes", "4.25.0", []byte("{}"), []byte("{}"))
}
