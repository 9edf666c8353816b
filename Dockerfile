# One target per program: relay (the default, for Kafka), relay-rabbitmq and relay-rocketmq,
# and the examples order-service, stock-service and checkout.
#
#   docker build --target order-service .

FROM golang:1.26-alpine AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/ ./cmd/relay ./examples/order-service ./examples/stock-service ./examples/checkout

FROM build AS build-rabbitmq
RUN CGO_ENABLED=0 go build -C rabbitmq -trimpath -o /out/rabbitmq/ ./cmd/relay

FROM build AS build-rocketmq
RUN CGO_ENABLED=0 go build -C rocketmq -trimpath -o /out/rocketmq/ ./cmd/relay

# Alpine brings root certificates for TLS, and wget for health checks.
FROM alpine:3.22 AS base
# A numeric user lets Kubernetes verify runAsNonRoot.
USER 65532:65532

FROM base AS service
ENV HTTP_ADDR=0.0.0.0:8080
EXPOSE 8080
HEALTHCHECK --interval=5s --start-period=30s CMD wget -q -O /dev/null "http://127.0.0.1:${HTTP_ADDR##*:}/readyz"

FROM service AS order-service
COPY --from=build /out/order-service /usr/local/bin/
ENTRYPOINT ["order-service"]

FROM service AS stock-service
COPY --from=build /out/stock-service /usr/local/bin/
ENTRYPOINT ["stock-service"]

FROM base AS checkout
COPY --from=build /out/checkout /usr/local/bin/
ENTRYPOINT ["checkout"]

FROM base AS any-relay
ENV ADMIN_ADDR=0.0.0.0:9464
EXPOSE 9464
HEALTHCHECK --interval=5s --start-period=30s CMD wget -q -O /dev/null "http://127.0.0.1:${ADMIN_ADDR##*:}/readyz"
ENTRYPOINT ["relay"]
CMD ["run"]

FROM any-relay AS relay-rabbitmq
COPY --from=build-rabbitmq /out/rabbitmq/relay /usr/local/bin/

FROM any-relay AS relay-rocketmq
COPY --from=build-rocketmq /out/rocketmq/relay /usr/local/bin/

FROM any-relay AS relay
COPY --from=build /out/relay /usr/local/bin/
