package rocketmq

import (
	"bytes"
	"fmt"
	"io"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

const (
	// Three bits of a compressed message's SysFlag name its codec. Zero is zlib too.
	codecBits                      = 7 << 8
	codecLZ4, codecZSTD, codecZlib = 1 << 8, 2 << 8, 3 << 8

	// maxBodyBytes bounds what a small body may expand to.
	maxBodyBytes = 64 << 20
)

// bodyOf returns a message's body as its producer gave it. The client undoes
// zlib, and passes on what other codecs wrote as if it were the body.
func bodyOf(in *primitive.MessageExt) ([]byte, error) {
	var plain io.Reader
	switch codec := in.SysFlag & codecBits; {
	case in.SysFlag&primitive.FlagCompressed == 0 || codec == 0 || codec == codecZlib:
		return in.Body, nil
	case codec == codecLZ4:
		plain = lz4.NewReader(bytes.NewReader(in.Body))
	case codec == codecZSTD:
		decoder, err := zstd.NewReader(bytes.NewReader(in.Body), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxMemory(2*maxBodyBytes))
		if err != nil {
			return nil, err
		}
		defer decoder.Close()
		plain = decoder
	default:
		return nil, fmt.Errorf("codec %d is unknown", codec>>8)
	}
	body, err := io.ReadAll(io.LimitReader(plain, maxBodyBytes+1))
	if len(body) > maxBodyBytes {
		return nil, fmt.Errorf("the body expands to over %d MiB", maxBodyBytes>>20)
	}
	return body, err
}
