// Checks an echo server through a connection that C has made, as a vendor's library would.
//
// usage: go_client ADDRESS
package main

/*
#include <arpa/inet.h>

static int dial(const char *address) {
	struct sockaddr_in server = {AF_INET, htons(7000), {inet_addr(address)}};
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	return connect(fd, (struct sockaddr *)&server, sizeof server) == 0 ? fd : -1;
}
*/
import "C"

import (
	"fmt"
	"io"
	"os"
)

func main() {
	connection := os.NewFile(uintptr(C.dial(C.CString(os.Args[1]))), "connection")
	for round := 0; round < 100; round++ {
		sent, received := fmt.Sprintf("%08d", round), make([]byte, 8)
		connection.WriteString(sent)
		if _, err := io.ReadFull(connection, received); err != nil || string(received) != sent {
			panic(err)
		}
	}
}
