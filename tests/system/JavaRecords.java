import java.nio.ByteBuffer;
import java.util.Collections;
import java.util.HexFormat;
import java.util.Map;
import org.apache.kafka.common.serialization.LongSerializer;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.SchemaBuilder;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.json.JsonConverter;

/** Prints named keys and values in hex, as Kafka's own Java serializers write them. */
class JavaRecords {
    static void print(String name, byte[] bytes) {
        System.out.println(name + " " + HexFormat.of().formatHex(bytes));
    }

    static void print(String name, Struct struct, boolean isKey) {
        var converter = new JsonConverter();
        converter.configure(Map.of(), isKey);
        print(name, converter.fromConnectData("topic", struct.schema(), struct));
    }

    public static void main(String[] arguments) {
        var vector = ByteBuffer.allocate(4 * 32);
        for (int i = 1; i <= 32; i++) vector.putFloat((float) Math.sin(i));
        print("vector", vector.array());

        // Debezium's envelope, for a table with an id and a pgvector column.
        var key = SchemaBuilder.struct().field("id", Schema.INT64_SCHEMA).build();
        var row = SchemaBuilder.struct().optional().field("id", Schema.INT64_SCHEMA)
            .field("vector", SchemaBuilder.array(Schema.FLOAT64_SCHEMA).optional().build()).build();
        var envelope = SchemaBuilder.struct().field("before", row).field("after", row)
            .field("op", Schema.STRING_SCHEMA).build();
        for (long id : new long[] {77, 123}) {
            var after = new Struct(row).put("id", id).put("vector", Collections.nCopies(32, 1.0 / id));
            print("long" + id, new LongSerializer().serialize("topic", id));
            print("key" + id, new Struct(key).put("id", id), true);
            print("create" + id, new Struct(envelope).put("op", "c").put("after", after), false);
            print("delete" + id, new Struct(envelope).put("op", "d").put("before", new Struct(row).put("id", id)), false);
        }
    }
}
