import java.util.Map;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.compression.CompressionType;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;

/** Does what the Go client cannot. Its arguments are a name server, a broker, a topic and a text. */
public class JavaClient {
    public static void main(String[] args) throws Exception {
        // One topic of each message type, named after it.
        DefaultMQAdminExt admin = new DefaultMQAdminExt();
        admin.setNamesrvAddr(args[0]);
        admin.start();
        for (String type : new String[] {"NORMAL", "FIFO", "DELAY"}) {
            TopicConfig topic = new TopicConfig(type, 1, 1);
            topic.setAttributes(Map.of("+message.type", type));
            admin.createAndUpdateTopicConfig(args[1], topic);
        }

        // The text, in each codec.
        DefaultMQProducer producer = new DefaultMQProducer("java");
        producer.setNamesrvAddr(args[0]);
        producer.setSendMsgTimeout(60_000);
        producer.start();
        for (CompressionType codec : CompressionType.values()) {
            producer.setCompressType(codec);
            producer.send(new Message(args[2], "", codec.name(), args[3].getBytes()));
        }
        System.exit(0);
    }
}
