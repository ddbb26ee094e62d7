// Drives sarama as python_clients.py drives the Python clients:
//
//	sarama ACTION ADDRESS [NAME=VALUE ...]
//
// The action "read" prints every partition from its start, without a group.
package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/Shopify/sarama"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func configure(pairs []string) *sarama.Config {
	config := sarama.NewConfig()
	config.Producer.Return.Successes = true // A synchronous producer demands it.
	for _, pair := range pairs {
		switch name, value, _ := strings.Cut(pair, "="); name {
		case "version":
			config.Version = must(sarama.ParseKafkaVersion(value))
		case "acks":
			config.Producer.RequiredAcks = sarama.RequiredAcks(must(strconv.Atoi(value)))
		case "codec":
			config.Producer.Compression = map[string]sarama.CompressionCodec{
				"gzip":   sarama.CompressionGZIP,
				"snappy": sarama.CompressionSnappy,
				"lz4":    sarama.CompressionLZ4,
				"zstd":   sarama.CompressionZSTD,
			}[value]
		case "token":
			config.Net.SASL.Enable = true
			config.Net.SASL.User = "anyone"
			config.Net.SASL.Password = value
		case "ca":
			roots := x509.NewCertPool()
			roots.AppendCertsFromPEM(must(os.ReadFile(value)))
			config.Net.TLS.Enable = true
			config.Net.TLS.Config = &tls.Config{RootCAs: roots}
		default:
			log.Fatalf("there is no option %s", name)
		}
	}
	return config
}

func produce(addresses []string, config *sarama.Config) {
	producer := must(sarama.NewSyncProducer(addresses, config))
	defer producer.Close()
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		message := sarama.ProducerMessage{Topic: "t", Value: sarama.StringEncoder(lines.Text())}
		if _, _, err := producer.SendMessage(&message); err != nil {
			log.Fatal(err)
		}
		fmt.Println("sent")
	}
}

func read(running context.Context, addresses []string, config *sarama.Config) {
	consumer := must(sarama.NewConsumer(addresses, config))
	for _, partition := range must(consumer.Partitions("t")) {
		messages := must(consumer.ConsumePartition("t", partition, sarama.OffsetOldest)).Messages()
		go func() {
			for message := range messages {
				fmt.Println(string(message.Value))
			}
		}()
	}
	<-running.Done()
}

type printer struct{}

func (printer) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (printer) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (printer) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		session.MarkMessage(message, "")
		fmt.Println(string(message.Value))
	}
	return nil
}

func consume(running context.Context, addresses []string, config *sarama.Config) {
	group := must(sarama.NewConsumerGroup(addresses, "g", config))
	defer group.Close()
	for running.Err() == nil {
		// Each call lasts for one generation, and sarama leaves it to its caller to try again.
		if err := group.Consume(running, []string{"t"}, printer{}); err != nil {
			log.Print(err)
			time.Sleep(100 * time.Millisecond)
		}
	}
}

func main() {
	running, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	addresses, config := []string{os.Args[2]}, configure(os.Args[3:])
	switch os.Args[1] {
	case "produce":
		produce(addresses, config)
	case "read":
		read(running, addresses, config)
	case "consume":
		consume(running, addresses, config)
	}
}
