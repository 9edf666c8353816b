import java.lang.reflect.Field;
import org.apache.rocketmq.proxy.config.ConfigurationManager;
import org.apache.rocketmq.proxy.processor.DefaultMessagingProcessor;
import org.apache.rocketmq.proxy.processor.MessagingProcessor;
import org.apache.rocketmq.proxy.remoting.RemotingProtocolServer;
import org.apache.rocketmq.proxy.service.cert.TlsCertificateManager;
import org.apache.rocketmq.remoting.netty.NettyRemotingServer;
import org.apache.rocketmq.remoting.netty.NettyServerConfig;

/** Runs RocketMQ's proxy without its gRPC port. No setting keeps either port to loopback. */
public class LoopbackProxy extends RemotingProtocolServer {
    LoopbackProxy(MessagingProcessor processor) throws Exception {
        super(processor, new TlsCertificateManager());
        Field config = NettyRemotingServer.class.getDeclaredField("nettyServerConfig");
        config.setAccessible(true);
        ((NettyServerConfig) config.get(defaultRemotingServer)).setBindAddress("127.0.0.1");
    }

    public static void main(String[] args) throws Exception {
        ConfigurationManager.initEnv();
        ConfigurationManager.initConfig();
        MessagingProcessor processor = DefaultMessagingProcessor.createForClusterMode();
        processor.start();
        new LoopbackProxy(processor).start();
        System.out.println("boot success");
    }
}
