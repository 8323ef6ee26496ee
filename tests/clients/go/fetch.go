// Fetch prints the body of each URL. Its transport, like any that is made by hand, uses no proxy.
package main

import (
	"io"
	"log"
	"net/http"
	"os"
)

func main() {
	client := http.Client{Transport: &http.Transport{ForceAttemptHTTP2: true}}
	for _, url := range os.Args[1:] {
		response, err := client.Get(url)
		if err != nil {
			log.Fatal(err)
		}
		if _, err := io.Copy(os.Stdout, response.Body); err != nil {
			log.Fatal(err)
		}
		response.Body.Close()
	}
}
