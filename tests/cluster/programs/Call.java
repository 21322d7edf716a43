import java.net.URL;

/** `URL` prints what is there, with every default. */
class Call {
    public static void main(String[] arguments) throws Exception {
        System.out.println(new String(new URL(arguments[0]).openStream().readAllBytes()));
    }
}
