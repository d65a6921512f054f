// Looks up a history, decodes under a filter and ranks, with `sidstream serve` and the JDK alone.
//
//   java examples/Recommend.java http://127.0.0.1:8470/versions/1 '{"in_stock": true}' sku1 sku2
//
// The token, if any, comes from SIDSTREAM_SERVER__TOKEN. A real service would use a JSON library.

import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

static final int BEAM_WIDTH = 10;
static final int DECODED_LEVELS = 3;

final HttpClient client = HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

record Beam(List<Integer> codes, double score) {}

void main(String[] arguments) throws Exception {
    String versionUrl = arguments[0];
    String history = Stream.of(arguments).skip(2).map(id -> '"' + id + '"').toList().toString();
    String filters = "\"where\": %s, \"exclude\": %s".formatted(arguments[1], history);

    String lookup = post(versionUrl + "/lookup", "{\"item_ids\": %s, \"include_deleted\": true}".formatted(history));
    List<List<Integer>> prompt = parseCodeLists(lookup);
    IO.println(lookup);

    List<Beam> beams = List.of(new Beam(List.of(), 0));
    for (int level = 0; level < DECODED_LEVELS && !beams.isEmpty(); level++) {
        String request = "{\"prefixes\": %s, %s}".formatted(beams.stream().map(Beam::codes).toList(), filters);
        List<List<Integer>> allowedCodes = parseCodeLists(post(versionUrl + "/allowed", request));
        List<Beam> candidates = new ArrayList<>();
        for (int row = 0; row < beams.size(); row++) {
            Beam beam = beams.get(row);
            for (int code : allowedCodes.get(row)) {
                List<Integer> codes = Stream.concat(beam.codes().stream(), Stream.of(code)).toList();
                candidates.add(new Beam(codes, beam.score() + scoreLastCode(prompt, codes)));
            }
        }
        beams = candidates.stream().sorted(Comparator.comparing(Beam::score).reversed()).limit(BEAM_WIDTH).toList();
    }

    var beamObjects = beams.stream().map(beam -> "{\"sid\": %s, \"score\": %s}".formatted(beam.codes(), beam.score()));
    String request = "{\"history\": %s, \"beams\": %s, \"k\": 5, %s}".formatted(history, beamObjects.toList(), filters);
    IO.println(post(versionUrl + "/rank", request));
}

/** Replace this with your model's log-probability. It prefers prefixes that occur in the prompt. */
double scoreLastCode(List<List<Integer>> prompt, List<Integer> codes) {
    return prompt.stream().anyMatch(sid -> sid.subList(0, codes.size()).equals(codes)) ? -0.1 : -3;
}

String post(String url, String body) throws Exception {
    var request = HttpRequest.newBuilder(URI.create(url)).POST(HttpRequest.BodyPublishers.ofString(body));
    if (System.getenv("SIDSTREAM_SERVER__TOKEN") instanceof String token) {
        request.header("Authorization", "Bearer " + token);
    }
    var response = client.send(request.build(), HttpResponse.BodyHandlers.ofString());
    if (response.statusCode() != 200) {
        throw new IOException("HTTP " + response.statusCode() + ": " + response.body());
    }
    return response.body();
}

/** Return the integer lists within the response's field `sids` or `codes`, without nulls. */
List<List<Integer>> parseCodeLists(String json) {
    String lists = json.replaceFirst(".*?\"(?:sids|codes)\":\\[([^\"]*).*", "$1");
    return Pattern.compile("\\[([\\d,]*)]").matcher(lists).results()
        .map(list -> Stream.of(list.group(1).split(",")).filter(code -> !code.isEmpty()).map(Integer::valueOf).toList())
        .toList();
}
