package rocketmq

import (
	"bytes"
	"testing"

	"github.com/apache/rocketmq-client-go/v2/primitive"
	"github.com/pierrec/lz4/v4"
	"github.com/stretchr/testify/require"
)

func TestABodyThatCannotBeDecompressedIsMarked(t *testing.T) {
	t.Parallel()
	var huge bytes.Buffer
	compressor := lz4.NewWriter(&huge)
	_, err := compressor.Write(make([]byte, maxBodyBytes+1))
	require.NoError(t, err)
	require.NoError(t, compressor.Close())

	for want, c := range map[string]struct {
		codec int32
		body  []byte
	}{
		"lz4":         {codecLZ4, []byte("damaged")},
		"magic":       {codecZSTD, []byte("damaged")},
		"codec 5":     {5 << 8, []byte("unknown")},
		"over 64 MiB": {codecLZ4, huge.Bytes()},
	} {
		m := decode(&primitive.MessageExt{Message: primitive.Message{Body: c.body}, SysFlag: primitive.FlagCompressed | c.codec})
		require.Contains(t, m.Metadata[stillCompressed], want)
		require.EqualValues(t, c.body, m.Payload)
	}
}
